// Moved.
export * from './routes';
