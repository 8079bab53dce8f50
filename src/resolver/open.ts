// Moved.
export * from './connection';
