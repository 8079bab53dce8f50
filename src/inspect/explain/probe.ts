// Moved.
export * from './reach';
