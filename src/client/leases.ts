// Moved.
export * from './default-client';
