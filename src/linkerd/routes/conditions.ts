// Moved.
export * from './match';
