// Moved.
export * from './report';
