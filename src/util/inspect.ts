// Moved.
export * from './log';
