// Moved.
export * from './channel';
