// Moved.
export * from '../watchers/runtime';
