// Moved.
export * from './values';
