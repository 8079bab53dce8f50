// Moved.
export * from './cluster-balancer';
