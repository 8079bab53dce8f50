// Moved.
export * from './assignment';
