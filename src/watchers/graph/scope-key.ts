// Moved.
export * from './scopes';
