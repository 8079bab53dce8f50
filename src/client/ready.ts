// Moved.
export * from '../watchers/target-watch';
