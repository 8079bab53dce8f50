// Moved.
export * from './tls';
