// Moved.
export * from './hash-policy';
