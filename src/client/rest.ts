// Moved.
export * from '../sources/rest';
