// Moved.
export * from './collections';
