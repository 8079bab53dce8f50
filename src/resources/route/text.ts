// Moved.
export * from './reading';
