// Moved.
export * from './dependency';
