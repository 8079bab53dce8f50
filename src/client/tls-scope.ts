// Moved.
export * from '../bootstrap/tls-scope';
