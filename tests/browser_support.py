"""Headless Chromium. A missing browser is a failure."""

import shutil

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait


def chromium():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert None not in (program, driver), "Install chromium and chromedriver."
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in ("headless", "no-sandbox", "disable-gpu", "mute-audio", "window-size=1280,800"):
        options.add_argument(f"--{flag}")
    options.add_argument("--disable-dev-shm-usage")
    options.add_argument("--disable-background-networking")
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


class Page:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def until(self, condition):
        WebDriverWait(self.browser, 60, 0.05).until(lambda _: self.run(f"return {condition}"))

    def texts(self, selector, count):
        """Once there are so many."""
        found = f"[...document.querySelectorAll('{selector}')]"
        self.until(f"{found}.length === {count}")
        return self.run(f"return {found}.map((each) => each.textContent)")
