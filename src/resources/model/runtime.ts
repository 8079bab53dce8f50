// Moved.
export * from '../runtime';
