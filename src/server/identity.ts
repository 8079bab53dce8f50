// Moved.
export * from './xds-server';
