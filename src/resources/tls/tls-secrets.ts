// Moved.
export * from './secrets';
