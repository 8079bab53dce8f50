// Moved.
export * from './peer-names';
