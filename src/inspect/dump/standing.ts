// Moved.
export * from './fallback-servers';
