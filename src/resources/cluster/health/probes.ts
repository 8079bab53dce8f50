// Moved.
export * from '../health-checks';
