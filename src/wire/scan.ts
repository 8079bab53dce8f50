// Moved.
export * from './fields';
