// Moved.
export * from './protocol';
