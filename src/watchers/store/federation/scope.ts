// Moved.
export * from '../fallback';
