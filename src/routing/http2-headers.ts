// Moved.
export * from './http-headers';
