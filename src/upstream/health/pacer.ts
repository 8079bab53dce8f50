// Moved.
export * from './check-loop';
