// Moved.
export * from './addresses';
