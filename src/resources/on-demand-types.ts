// Moved.
export * from './types';
