// Moved.
export * from './transports';
