// Moved.
export * from '../request-hash';
