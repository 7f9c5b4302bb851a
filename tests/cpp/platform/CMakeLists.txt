cupola_test(platform cupola_platform)
