// Moved.
export * from './store';
