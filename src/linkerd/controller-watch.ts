// Moved.
export * from './controller';
