// Moved.
export * from './terminal';
