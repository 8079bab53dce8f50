// Moved.
export * from './graph';
