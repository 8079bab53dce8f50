// Moved.
export * from './listener';
