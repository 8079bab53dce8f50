// Moved.
export * from './entry';
