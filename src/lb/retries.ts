// Moved.
export * from './member';
