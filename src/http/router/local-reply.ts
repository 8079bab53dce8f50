// Moved.
export * from './local-response';
