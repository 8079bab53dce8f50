// Moved.
export * from '../call-credentials';
