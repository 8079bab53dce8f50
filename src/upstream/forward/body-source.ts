// Moved.
export * from './body';
