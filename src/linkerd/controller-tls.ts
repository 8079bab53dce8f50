// Moved.
export * from './dial';
