// Moved.
export * from '../watchers/store/followers';
