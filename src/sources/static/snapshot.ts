// Moved.
export * from '../snapshot';
