// Moved.
export * from './clock';
