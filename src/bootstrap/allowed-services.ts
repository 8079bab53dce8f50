// Moved.
export * from './config';
