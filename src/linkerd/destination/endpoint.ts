// Moved.
export * from './endpoints';
