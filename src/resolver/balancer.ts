// Moved.
export * from './channel-router';
