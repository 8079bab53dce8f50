// Moved.
export * from './watch';
