// Moved.
export * from './index';
