// Moved.
export * from './credentials';
